#include "run_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../fail.h"
#include "file.h"
#include "report.h"

static void refuse_earlier_run(const char *folder) {
    DIR *listing = opendir(folder);
    if (!listing) fail(EXIT_BAD_INPUT, "-o %s: %s. Choose another folder.", folder, strerror(errno));
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (fnmatch("model_[0-9]*.bin", entry->d_name, 0) == 0)
            fail(EXIT_BAD_INPUT,
                 "%s: holds %s from an earlier run. Choose another folder with -o, or move it away.", folder,
                 entry->d_name);
    closedir(listing);
}

static void keep_tokenizer(const Tokenizer *tokenizer, const char *path) {
    if (access(path, F_OK) != 0) {
        tokenizer_write(tokenizer, path);
        return;
    }
    Tokenizer present = tokenizer_read(path);
    if (present.table_bytes != tokenizer->table_bytes ||
        memcmp(present.table, tokenizer->table, present.table_bytes) != 0)
        fail(EXIT_BAD_INPUT,
             "%s: is not this run's tokenizer. Choose another folder with -o, or move it away.", path);
    tokenizer_free(&present);
}

void run_folder_create(const char *folder, const Tokenizer *tokenizer) {
    if (!make_folders(folder))
        fail(EXIT_BAD_INPUT, "%s: cannot be created: %s. Choose another folder with -o.", folder,
             strerror(errno));
    refuse_earlier_run(folder);
    char *tokenizer_path = format_text("%s/tokenizer.bin", folder),
         *log_path = format_text("%s/main.log", folder);
    if (tokenizer->count) keep_tokenizer(tokenizer, tokenizer_path);
    report_log_to(log_path);
    free(tokenizer_path);
    free(log_path);
}

char *run_folder_model_path(const char *folder, int step) {
    return format_text("%s/model_%08d.bin", folder, step);
}
