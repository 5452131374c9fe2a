// Saving a run, and going on from where it was saved. docs/checkpoints.md has the guarantees.
#pragma once

#include "run_folder.h"

// With -y 1, the latest sound checkpoint, if there is one. Exits if all are damaged, or if it does not suit
// the options.
Resumed checkpoint_find(const Options *options);

// Gives the task what it has kept of the run's first model. Exits if that is for other data.
void checkpoint_restore_reference(const Trainer *trainer, Job *job);

// Gives the model its weights and optimizer state, and the job its place in the data and its history.
// Unless the run only evaluates, it then prunes as a save does.
void checkpoint_restore(RunFolder *run, Trainer *trainer, Job *job);

// Every rank calls this, between two steps. `loss` is that of the weights as they are now.
void checkpoint_save(RunFolder *folder, Trainer *trainer, Job *job, int step, double loss);

// Every rank calls these too, and rank 0 writes the weights alone. It gets the checksum of the whole file.
uint32_t save_model(const Trainer *trainer, const Job *job, const char *path, int step, Score score);
// Of a run without checkpoints.
void save_final_model(const RunFolder *folder, const Trainer *trainer, const Job *job, int step);
