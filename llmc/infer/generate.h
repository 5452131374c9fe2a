// Generating tokens from a model, with the keys and values of earlier ones kept.
#pragma once

#include "../job/job.h"

// One sample, from the job's prompt.
void generate_sample(const Model *model, const Job *job);

// --converse: a reply to each line of standard input, which has the ids of the whole conversation so far. A
// template may rewrite earlier turns, so what is reused is as much as a line shares with the one before and
// its reply. With --prompts the lines are unrelated, and several are answered at a time.
void generate_replies(const Model *model, const Options *options);
