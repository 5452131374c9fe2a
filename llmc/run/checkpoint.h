// Saving a run, and going on from where it was saved. docs/checkpoints.md has the formats and the guarantees.
#pragma once

#include "../formats/model_file.h"
#include "job.h"
#include "trainer.h"

// With -y 1, the step of the latest sound checkpoint, whose model then takes the place of -e. -1 if there is
// none to resume. Exits if all are damaged, or if it does not suit the options.
int checkpoint_find(Options *options);

// Gives the model its weights and optimizer state, and the job its place in the data and its history.
void checkpoint_restore(Trainer *trainer, Job *job, const Options *options);

// Every rank calls this, between two steps. `loss` is that of the weights as they are now.
void checkpoint_save(Trainer *trainer, Job *job, const Options *options, int step, double loss);

// The weights alone. Returns the checksum of the whole file.
uint32_t save_model(const Model *model, const Job *job, const char *path, int step, Score score);
void save_final_model(const Model *model, const Job *job, const Options *options,
                      int step); // of a run without checkpoints
