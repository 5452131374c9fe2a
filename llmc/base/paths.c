#include "paths.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fail.h"

void fail_to_write(const char *path, int error) {
    fail(EXIT_BAD_INPUT, "%s: cannot be written: %s. Check the folder and its free space.", path,
         strerror(error));
}

// A new name survives a power cut only once its folder is synced. Some file systems cannot do that.
void sync_folder_of(const char *path) {
    char *copy = format_text("%s", path);
    int folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0 && fsync(folder) != 0 && errno != EINVAL) fail_to_write(path, errno);
    if (folder >= 0) close(folder);
    free(copy);
}

bool path_exists(const char *path) { return lstat(path, &(struct stat){0}) == 0; }

bool make_folders(const char *folder) {
    char *path = format_text("%s/", folder);
    bool made = true;
    for (char *slash = strchr(path + 1, '/'); slash && made; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        made = mkdir(path, 0777) == 0 || errno == EEXIST;
        *slash = '/';
    }
    free(path);
    return made;
}
