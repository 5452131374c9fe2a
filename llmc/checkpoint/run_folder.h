// The folder that -o names: who may use it, and which checkpoints in it are whole.
//
// A checkpoint is whole if its DONE file exists. While its files are being written or removed, that file is
// named DONE_<step>.partial. Either is the record that they are ours: whatever else is in the way is set
// aside under another name, and never removed.
#pragma once

#include <limits.h>

#include "../job/job.h"

typedef struct {
    char text[PATH_MAX];
} RunPath;

typedef struct {
    struct Entry *items;
    int count;
} Entries;

typedef struct {
    const char *path; // NULL without -o
    bool writes_safetensors;
    int log;             // main.log, once it is open; or -1
    Entries checkpoints; // the DONE files of the whole ones, oldest first
    int oldest;          // those before it are gone, or are kept for good
} RunFolder;

RunPath run_folder_file(const char *folder, const char *name);
RunPath run_folder_state(const char *folder, int step, int rank);
RunPath run_folder_found_model(const char *folder, int step); // in whichever format is there

// The highest step below `limit` with a whole checkpoint, or -1.
int run_folder_latest(const char *folder, int limit);

// Renames the file, if there is one, to PATH.1 or the next number that is free. `why` starts the note.
void run_folder_set_aside(RunPath path, const char *why);

// Every rank calls these two, and keeps to the folder that it opens in them, whatever becomes of its name.

// Exits if another run is using the folder, or if a fresh start would mix with an earlier run. Changes
// nothing.
RunFolder run_folder_claim(const Options *options);
// Creates it if need be, clears away unfinished files, opens main.log and puts the tokenizer in it. A run
// that has steps left sets aside what lies after the one that it resumes from.
void run_folder_start(RunFolder *folder, const Job *job);

// After that, where the run's models go.
RunPath run_folder_model(const RunFolder *folder, int step);
RunPath run_folder_best(const RunFolder *folder);

// The rest are for rank 0.

void run_folder_begin_checkpoint(const RunFolder *folder, int step, int ranks);
void run_folder_end_checkpoint(RunFolder *folder, int step);
// Once `step` has a whole checkpoint, removes those that -nk and -nm do not keep, except that of `spared`.
void run_folder_prune(RunFolder *folder, const Options *options, int step, int spared);
