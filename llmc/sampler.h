// Choosing the next token.
#pragma once

// The first token whose cumulative probability exceeds `coin`, which is in [0, 1). At temperature 0, the
// likeliest.
int sample_token(const float *logits, int V, float temperature, float coin);
