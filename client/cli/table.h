/* Aligned columns on a terminal. Cells are escaped, so a name cannot move the cursor or change colours. */
#pragma once

#include <jansson.h>

/* A table is an array of rows; free it with json_decref(). `headings` ends with NULL, and a heading that
 * begins with '>' makes its column flush right. */
json_t *table_new(const char *const *headings);
/* Adds a cell, to a new row if the last one is full. */
__attribute__((format(printf, 2, 3))) void table_add(json_t *table, const char *format, ...);
/* The integer `key` of `object`, or "-". */
void table_add_count(json_t *table, json_t *object, const char *key);
/* Prints and frees it; NULL prints nothing. With `max_columns` above 0, the widest columns are cut so that
 * lines fit. */
void table_print(json_t *table, size_t max_columns);
