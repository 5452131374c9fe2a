#include "run_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../base/fail.h"
#include "../base/paths.h"
#include "../formats/file.h"
#include "../formats/model_file.h"
#include "../formats/state_file.h"
#include "../ranks/ranks.h"
#include "../report/report.h"

#define ANOTHER "Choose another folder with -o"

// ---- Names

__attribute__((format(printf, 1, 2))) static RunPath path_of(const char *format, ...) {
    RunPath path;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    if (length >= (int)sizeof path.text) fail(EXIT_BAD_INPUT, "-o: the path is too long. " ANOTHER ".");
    return path;
}

// One of a checkpoint's files.
typedef struct Entry {
    enum { MODEL, STATE, MARKER } kind;
    int step, rank;
    bool unfinished, is_safetensors;
} Entry;

static const char *const model_suffixes[] = {".bin", ".safetensors"};

static bool exists(RunPath path) { return path_exists(path.text); }

static RunPath best_in(const char *folder, bool is_safetensors) {
    return path_of("%s/best%s", folder, model_suffixes[is_safetensors]);
}

static RunPath found_best(const char *folder) { return best_in(folder, exists(best_in(folder, true))); }

static RunPath path_in(const char *folder, Entry entry) {
    const char *suffix = entry.unfinished ? UNFINISHED : "";
    switch (entry.kind) {
    case MODEL:
        return path_of("%s/model_%08d%s%s", folder, entry.step, model_suffixes[entry.is_safetensors], suffix);
    case STATE: return path_of("%s/state_%08d_%05d.bin%s", folder, entry.step, entry.rank, suffix);
    default: return path_of("%s/DONE_%08d%s", folder, entry.step, suffix);
    }
}

RunPath run_folder_file(const char *folder, const char *name) { return path_of("%s/%s", folder, name); }
RunPath run_folder_model(const RunFolder *folder, int step) {
    return path_in(folder->path, (Entry){MODEL, step, .is_safetensors = folder->writes_safetensors});
}
RunPath run_folder_found_model(const char *folder, int step) {
    RunPath safetensors = path_in(folder, (Entry){MODEL, step, .is_safetensors = true});
    return exists(safetensors) ? safetensors : path_in(folder, (Entry){MODEL, .step = step});
}
RunPath run_folder_state(const char *folder, int step, int rank) {
    return path_in(folder, (Entry){STATE, step, .rank = rank});
}
RunPath run_folder_best(const RunFolder *folder) { return best_in(folder->path, folder->writes_safetensors); }
static RunPath marker(const char *folder, int step, bool unfinished) {
    return path_in(folder, (Entry){MARKER, step, .unfinished = unfinished});
}

// Whether `name` is spelled exactly as we would spell it.
static bool parse_name(const char *name, Entry *entry) {
    char *rest = NULL;
    long step = strtol(name + strcspn(name, "0123456789"), &rest, 10);
    long rank = *rest == '_' ? strtol(rest + 1, NULL, 10) : 0;
    if (step > INT_MAX || rank < 0 || rank > MOST_RANKS) return false;
    *entry = (Entry){*name == 'm'   ? MODEL
                     : *name == 's' ? STATE
                                    : MARKER,
                     (int)step, (int)rank, strstr(name, UNFINISHED) != NULL,
                     strstr(name, model_suffixes[true]) != NULL};
    return strcmp(path_in("", *entry).text + 1, name) == 0;
}

static void append(Entries *entries, Entry entry) {
    int count = entries->count++;
    if ((count & (count - 1)) == 0) { // it is full
        Entry *larger = host_allocate(2 * (size_t)count, sizeof entry);
        if (count) memcpy(larger, entries->items, (size_t)count * sizeof entry);
        free(entries->items);
        entries->items = larger;
    }
    entries->items[count] = entry;
}

static int by_step_then_kind(const void *left, const void *right) {
    const Entry *a = left, *b = right;
    return a->step != b->step ? (a->step > b->step) - (a->step < b->step) : (int)a->kind - (int)b->kind;
}

// In the order of steps, and each DONE file after its checkpoint's files. For free().
static Entries list(const char *folder) {
    Entries entries = {0};
    int descriptor = path_open(folder, O_RDONLY | O_DIRECTORY);
    if (descriptor < 0 && errno == ENOENT) return entries;
    DIR *listing = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (!listing) fail(EXIT_BAD_INPUT, "-o %s: %s. " ANOTHER ".", folder, strerror(errno));
    Entry entry;
    for (const struct dirent *found; (found = readdir(listing));)
        if (parse_name(found->d_name, &entry)) append(&entries, entry);
    closedir(listing);
    if (entries.count) qsort(entries.items, (size_t)entries.count, sizeof entry, by_step_then_kind);
    return entries;
}

static int highest_step(const char *folder, unsigned kind, int limit) {
    Entries entries = list(folder);
    int highest = -1;
    for (int i = 0; i < entries.count; i++) {
        Entry entry = entries.items[i];
        if (entry.kind == kind && !entry.unfinished && entry.step < limit) highest = entry.step;
    }
    free(entries.items);
    return highest;
}

int run_folder_latest(const char *folder, int limit) { return highest_step(folder, MARKER, limit); }

// ---- Making room

void run_folder_set_aside(RunPath path, const char *why) {
    if (!exists(path)) return;
    RunPath aside;
    for (int number = 1; exists(aside = path_of("%s.%d", path.text, number));) number++;
    if (path_rename(path.text, aside.text) != 0) fail_to_write(aside.text, errno);
    report_note("Renamed %s to %s, because %s.", path.text, aside.text, why);
}

static void remove_entry(const char *folder, Entry entry) {
    // A DONE file is empty, so it has no header to check.
    remove_if_of_kind(path_in(folder, entry).text, entry.kind == MODEL ? MAGIC_MODEL : MAGIC_OPTIMIZER_STATE);
}

// ---- Checkpoints

void run_folder_begin_checkpoint(const RunFolder *folder, int step, int ranks) {
    const char *why = "the next checkpoint needs that name";
    run_folder_set_aside(run_folder_model(folder, step), why);
    for (int rank = 0; rank < ranks; rank++)
        run_folder_set_aside(run_folder_state(folder->path, step, rank), why);
    RunPath unfinished = marker(folder->path, step, true);
    int file = path_open(unfinished.text, O_WRONLY | O_CREAT);
    if (file < 0) fail_to_write(unfinished.text, errno);
    close(file);
    sync_folder_of(unfinished.text);
}

static void rename_marker(const char *folder, int step, bool to_unfinished) {
    RunPath to = marker(folder, step, to_unfinished);
    if (path_rename(marker(folder, step, !to_unfinished).text, to.text) != 0) fail_to_write(to.text, errno);
    sync_folder_of(to.text);
}

void run_folder_end_checkpoint(RunFolder *folder, int step) {
    rename_marker(folder->path, step, false);
    append(&folder->checkpoints, (Entry){MARKER, .step = step});
}

static void remove_checkpoint(const char *folder, int step, bool is_safetensors) {
    if (!exists(marker(folder, step, false))) return; // its user has been here first
    rename_marker(folder, step, true);
    remove_entry(folder, (Entry){MODEL, step, .is_safetensors = is_safetensors});
    for (int rank = 0; exists(run_folder_state(folder, step, rank)); rank++)
        remove_entry(folder, (Entry){STATE, step, .rank = rank});
    remove_entry(folder, (Entry){MARKER, step, .unfinished = true});
}

void run_folder_prune(RunFolder *folder, const Options *options, int step, int spared) {
    const Entries *checkpoints = &folder->checkpoints;
    // A run with no steps left leaves damaged checkpoints after its own, and those must not count.
    bool is_latest = checkpoints->count && checkpoints->items[checkpoints->count - 1].step == step;
    if (!options->keep_checkpoints || !is_latest) return;
    bool has_spared = false;
    for (; checkpoints->count - folder->oldest > options->keep_checkpoints; folder->oldest++) {
        int old = checkpoints->items[folder->oldest].step;
        bool is_milestone = old == 0 || (options->keep_every && old % options->keep_every == 0);
        has_spared |= old == spared;
        if (!is_milestone && old != spared) remove_checkpoint(folder->path, old, folder->writes_safetensors);
    }
    if (has_spared) checkpoints->items[--folder->oldest].step = spared; // until a later one is sound
}

// ---- Starting

// The kernel lets go of a lock however the run ends.
static void lock(int descriptor, const char *folder) {
    if (descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        fail(EXIT_BAD_INPUT,
             "%s: another run is using it. Wait for that to end, or choose another folder with -o.", folder);
}

// A log can be moved away, and NFS locks only files, so both the folder and its log are locked.
static int lock_log(const char *folder, int flags) {
    lock(hold_folder(folder), folder);
    RunPath path = path_of("%s/main.log", folder);
    int log = path_open(path.text, O_WRONLY | O_APPEND | flags);
    if (log < 0 && (flags & O_CREAT)) fail_to_write(path.text, errno);
    lock(log, folder);
    return log;
}

typedef struct {
    RunPath path;
    int step;
} Best;

static void read_step(void *context) {
    Best *best = context;
    ModelFile file = model_file_open(best->path.text);
    best->step = file.score.step;
    model_file_close(&file);
}

// A checkpoint is saved before its step is validated. So a later best model tells of removed checkpoints, and
// not of a run that was cut short before its first.
static bool best_is_past_a_checkpoint(const Options *options) {
    Best best = {.path = found_best(options->output)};
    if (exists(best.path)) free(attempt(read_step, &best));
    bool is_past_end = options->steps > 0 && best.step >= options->steps;
    return is_past_end || (options->checkpoint_every && best.step >= options->checkpoint_every);
}

static void refuse_earlier_run(const Options *options) {
    const char *folder = options->output;
    bool has_checkpoint = run_folder_latest(folder, INT_MAX) >= 0;
    if (options->resume && has_checkpoint) return;
    int step = highest_step(folder, MODEL, INT_MAX);
    bool was_cut_short = step < 0 || exists(marker(folder, step, true));
    if (options->resume && was_cut_short && !best_is_past_a_checkpoint(options)) return;
    if (step < 0 && !has_checkpoint && !exists(found_best(folder))) return;
    RunPath model = step >= 0 ? run_folder_found_model(folder, step) : found_best(folder);
    if (has_checkpoint)
        fail(EXIT_BAD_INPUT,
             "%s: holds checkpoints from an earlier run. Resume it with -y 1, or choose another folder with "
             "-o.",
             folder);
    fail(EXIT_BAD_INPUT,
         "%s: holds %s from an earlier run, and no checkpoint to resume. " ANOTHER ", or move it away. "
         "To train on from that model, name it with -e.",
         folder, strrchr(model.text, '/') + 1);
}

RunFolder run_folder_claim(const Options *options) {
    RunFolder folder = {options->output, .log = -1};
    if (!folder.path || options->plan) return folder;
    hold_folder(folder.path);
    if (ranks.rank != 0) return folder;
    folder.log = lock_log(folder.path, 0);
    refuse_earlier_run(options);
    return folder;
}

// A run that resumes goes on with its own, as long as the ids mean the same.
static void refuse_other_tokenizer(const Tokenizer *tokenizer, RunPath path, bool resumed) {
    Tokenizer present = tokenizer_read(path.text);
    size_t compared = tokenizer->table_bytes + (resumed ? 0 : tokenizer->extra_bytes);
    if (present.table_bytes + (resumed ? 0 : present.extra_bytes) != compared ||
        memcmp(present.table, tokenizer->table, compared) != 0)
        fail(EXIT_BAD_INPUT, "%s: is not this run's tokenizer. " ANOTHER ", or move it away.", path.text);
    tokenizer_free(&present);
}

static const char left_by_earlier_run[] = "it is from an earlier run that reached no checkpoint";

// Files that look unfinished are ours only if a run has been here. What lies after the step that this run
// goes on from would be taken for its latest work.
static void tidy(RunFolder *run, Entry entry, int resumed_step, bool trains, bool had_run) {
    const char *folder = run->path;
    bool is_resumed = resumed_step >= 0, is_later = entry.step > resumed_step && (trains || !is_resumed);
    bool is_abandoned =
        exists(marker(folder, entry.step, true)) && !exists(marker(folder, entry.step, false));
    bool is_waste = entry.unfinished || (is_abandoned && (is_resumed || entry.kind != MODEL));
    if ((is_waste && had_run) || (is_later && entry.kind == MARKER))
        remove_entry(folder, entry);
    else if (entry.kind == MARKER && !is_later)
        append(&run->checkpoints, entry);
    if (is_later)
        run_folder_set_aside(path_in(folder, entry),
                             is_resumed ? "this run resumes from an earlier step" : left_by_earlier_run);
}

// Every rank does this, as one on another machine may not have it. Once all hold it, it may be renamed.
static void create_and_hold(const char *folder) {
    if (hold_folder(folder) < 0 && (!make_folders(folder) || hold_folder(folder) < 0))
        fail(EXIT_BAD_INPUT, "%s: cannot be created: %s. " ANOTHER ".", folder, strerror(errno));
    ranks_wait();
}

void run_folder_start(RunFolder *run, const Job *job) {
    const char *folder = run->path;
    const Tokenizer *tokenizer = &job->tokenizer;
    int resumed_step = job->resumed.step;
    run->writes_safetensors = job->base.lora.rank || !config_is_gpt2(&job->config);
    create_and_hold(folder);
    if (ranks.rank != 0) return;
    RunPath tokenizer_path = path_of("%s/tokenizer.bin", folder);
    bool has_tokenizer = exists(tokenizer_path);
    if (tokenizer->count && has_tokenizer)
        refuse_other_tokenizer(tokenizer, tokenizer_path, resumed_step >= 0);
    if (run->log < 0) {
        run->log = lock_log(folder, O_CREAT);
        refuse_earlier_run(job->options); // which may have come and gone since the claim
    }
    if (tokenizer->count && !has_tokenizer) tokenizer_write(tokenizer, tokenizer_path.text);

    struct stat log;
    bool had_run = resumed_step >= 0 || (fstat(run->log, &log) == 0 && log.st_size > 0);
    Entries entries = list(folder);
    for (int i = 0; i < entries.count; i++)
        tidy(run, entries.items[i], resumed_step, job->steps > job->first_step, had_run);
    free(entries.items);
    RunPath unfinished_best = path_of("%s" UNFINISHED, run_folder_best(run).text);
    if (had_run) remove_if_of_kind(unfinished_best.text, MAGIC_MODEL);
    run_folder_set_aside(unfinished_best, "this run needs that name");
    if (resumed_step < 0) run_folder_set_aside(run_folder_best(run), left_by_earlier_run);
    if (resumed_step < 0 && had_run) {
        run_folder_set_aside(path_of("%s/main.log", folder), left_by_earlier_run);
        int earlier = run->log;
        run->log = lock_log(folder, O_CREAT);
        close(earlier);
    }
    report_log_to(run->log, path_of("%s/main.log", folder).text);
}
