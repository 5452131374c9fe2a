// Folders, and failing to write to them.
#pragma once

#include <stdbool.h>

bool path_exists(const char *path); // a broken link does

// Like mkdir -p. Sets errno if it fails.
bool make_folders(const char *folder);
void sync_folder_of(const char *path);

__attribute__((noreturn)) void fail_to_write(const char *path, int error);
