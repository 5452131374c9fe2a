// Choosing the next token.
#pragma once

// The first token whose cumulative probability exceeds `coin`, which is in [0, 1).
int sample_token(const float *logits, int V, float coin);
