// Lines of a key and a value, in the files of ~/.cache/llmhip. They hold only what can be found again, so no
// failure to read or write one is an error.
#pragma once

char *user_cache_find(const char *file_name, const char *key); // for free(), or NULL
void user_cache_add(const char *file_name, const char *key, const char *value);
