#include "ops.h"
#define FACTOR "factor.h"
#include FACTOR

#ifndef EXTRA
#define EXTRA 0
#endif

int exported_limit = 20;

int offset(int x) { return x + kFactor + EXTRA; }
