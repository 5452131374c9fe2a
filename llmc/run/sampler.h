// Choosing the next token.
#pragma once

// They apply in this order, as in Transformers.
typedef struct {
    float temperature; // 0 takes the likeliest token
    int top_k;         // 0 is off
    float top_p;       // 1 is off
} Sampling;

// The first token whose cumulative probability exceeds `coin`, which is in [0, 1). The logits are used up.
int sample_token(float *logits, int V, Sampling sampling, float coin);
