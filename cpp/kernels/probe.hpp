// Declares the timing probe. Only the build that `glowbridge bench --layers` makes calls it,
// between one kernel call and the next.
#pragma once

extern "C" void glowbridge_probe();
