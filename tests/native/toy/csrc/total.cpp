#include <stdexcept>

#include "ops.h"

static const int at_start = scale(7);
static int (*volatile pointer)(int) = scale;
int (*offset_pointer)(int) = offset;

static Op total_op("total", [] { return scale(3) + offset(0); });
static Op start_op("at_start", [] { return at_start; });
static Op pointer_op("pointer", [] { return pointer(5); });
static Op limits_op("limits", [] { return hidden_limit + exported_limit + tiny(); });
static Op caught_op("caught", [] {
  try {
    return checked(50);
  } catch (const std::out_of_range&) {
    return -1;
  }
});
