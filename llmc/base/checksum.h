// CRC-32, as in zlib.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Continues `checksum`, which starts at 0.
uint32_t checksum_add(uint32_t checksum, const void *data, size_t bytes);
