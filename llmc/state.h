// Moves weights and optimizer state between the host and their homes. They come and go in pieces, so that the
// host never holds a second copy of a model that barely fits.
#pragma once

#include "gpt2.h"
#include "io/state_file.h"

// The weights of -e, and moments of zero.
void state_start(GPT2 *model, const Options *options);

// The context of these three is the model. They store only what this rank keeps.
WeightSink state_store_weights;
StateTransfer state_store, state_fetch;

// Writes one value for each parameter.
void state_write_all(const GPT2 *model, OutputFile *file, const void *device, Precision precision);
// Continues `checksum` over the weights. Returns the offset of the first that is not finite, or SIZE_MAX.
size_t state_check_weights(const GPT2 *model, uint32_t *checksum);

// The state of up to piece_size parameters, on the device until it is returned.
State state_borrow(const GPT2 *model, size_t offset, size_t count);
void state_return(const GPT2 *model, size_t offset, size_t count);
