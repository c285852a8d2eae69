#include "proto/jsonx.h"

#include "proto/text.h"

#include <errno.h>
#include <math.h>

static void abandon(json_t **container)
{
    json_decref(*container);
    *container = NULL;
}

void jsonx_put(json_t **object, const char *key, json_t *value)
{
    if (json_object_set_new(*object, key, value) != 0)
        abandon(object);
}

void jsonx_put_count(json_t **object, const char *key, uint64_t count)
{
    jsonx_put(object, key, json_integer(count < INT64_MAX ? (json_int_t)count : INT64_MAX));
}

void jsonx_append(json_t **array, json_t *value)
{
    if (json_array_append_new(*array, value) != 0)
        abandon(array);
}

json_t *jsonx_step(int64_t step)
{
    return step < 0 ? json_null() : json_integer(step);
}

json_t *jsonx_range(bool exists, int64_t first, int64_t last)
{
    return exists ? json_pack("[II]", (json_int_t)first, (json_int_t)last) : json_null();
}

json_t *jsonx_real(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

json_t *jsonx_number(double value)
{
    return value == floor(value) && fabs(value) < 0x1p62 ? json_integer((json_int_t)value)
                                                         : jsonx_real(value);
}

json_t *jsonx_text(const char *text)
{
    char escaped[4096];
    if (text_is_name(text, sizeof escaped))
        return json_string(text);
    text_escape(escaped, sizeof escaped, text);
    return json_string(escaped);
}

enum status jsonx_parse(const char *text, size_t bytes, size_t flags, const char *complaint, json_t **json,
                        struct error *err)
{
    errno = 0;
    *json = json_loadb(text, bytes, flags, NULL);
    if (*json)
        return STATUS_OK;
    return errno == ENOMEM ? error_no_memory(err) : error_set(err, STATUS_INVALID, "%s", complaint);
}
