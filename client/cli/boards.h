/* A run's meters and scores as tables, for `polyak meters` and `polyak top`. */
#pragma once

#include "client/cli/cli.h"

/* `board` is what polyak_meters() gives. With `spark_width` above 0 each row ends with a sparkline, in place
 * of some columns. Both give NULL if there would be no row. */
json_t *boards_meter_table(json_t *board, size_t spark_width);
json_t *boards_score_table(json_t *board, size_t spark_width);

/* Adds the number `key` of `object` in a format like ".3f", or "-". */
void boards_add_number(json_t *table, json_t *object, const char *key, const char *format);
