// How many cores this process may keep busy.
#pragma once

// The size of the affinity mask, or the CPU quota of a container if that is smaller.
int usable_cores(void);
