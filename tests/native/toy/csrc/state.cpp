#include "ops.h"

int hidden_limit = 100;
int tiny() { return 0; }

static Op calls_op("calls", [] { return ++calls(); });
