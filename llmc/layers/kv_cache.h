// Attention's cache for generating: the keys and values of each sequence's tokens so far.
#pragma once

#include "../model/batch.h"

// Room for a pass's queries, keys and values, after those of its cached tokens.
void *rows_for_qkv(const Pass *pass, const Attention *a);
// The new tokens' keys and values go from those rows into the cache, and the cached tokens' come out.
void exchange_with_cache(const Pass *pass, const Attention *a, void *rows);
// For a pass that has one token of each sequence.
void attend_to_cache(const Pass *pass, const Attention *a, void *rows);
