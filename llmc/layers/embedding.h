// Tables of embeddings, by token, by position or by token type.
#pragma once

#include "../model/batch.h"

// Of an embedding of that many channels, for a model that scales by their root.
float root_scale(const Model *model, int channels);

// From the row of a document's first token on; or NULL.
const void *learned_positions(const Model *model);

// Adds the embedding of the first token type to each row, if the model has types. A lone text has no other.
void token_type_forward(const Pass *pass, void *rows);
void token_type_backward(const Pass *pass, const void *dout);

// The gradient of a table, unless it is frozen or absent, from that of the rows which were looked up in it.
void tokens_backward(const Pass *pass, const Tensor *table, const void *dout, float scale, bool accumulate);
void positions_backward(const Pass *pass, const Tensor *table, const void *dout);
