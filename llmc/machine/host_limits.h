// The limits that a container, or the machine itself, sets on this process.
#pragma once

#include <stddef.h>

int usable_cores(void);

// What can be allocated without swapping or being killed. SIZE_MAX if the system does not say.
size_t usable_host_bytes(void);
