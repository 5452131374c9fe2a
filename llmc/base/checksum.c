#include "checksum.h"

#include <string.h>

enum { STRIDE = 16 };

// table[i][byte] is the remainder of that byte with i zero bytes after it, so that a stride's look-ups are
// independent. Checkpoints are gigabytes, and a byte at a time would be slower than the disk.
static uint32_t table[STRIDE][256];

static uint32_t add_byte(uint32_t remainder, uint8_t byte) {
    return table[0][(remainder ^ byte) & 0xff] ^ remainder >> 8;
}

static void fill_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int bit = 0; bit < 8; bit++) remainder = remainder >> 1 ^ (-(remainder & 1) & 0xedb88320u);
        table[0][byte] = remainder;
    }
    for (int i = 1; i < STRIDE; i++)
        for (int byte = 0; byte < 256; byte++) table[i][byte] = add_byte(table[i - 1][byte], 0);
}

uint32_t checksum_add(uint32_t checksum, const void *data, size_t bytes) {
    if (!table[0][1]) fill_table();
    const uint8_t *next = data, *end = next + bytes;
    uint32_t remainder = ~checksum;
    for (; end - next >= STRIDE; next += STRIDE) {
        uint32_t words[STRIDE / 4];
        memcpy(words, next, STRIDE);
        words[0] ^= remainder;
        remainder = 0;
        for (int i = 0; i < STRIDE; i++) remainder ^= table[STRIDE - 1 - i][words[i / 4] >> i % 4 * 8 & 0xff];
    }
    while (next < end) remainder = add_byte(remainder, *next++);
    return ~remainder;
}
