#include <stdexcept>

#include "factor.h"
#include "ops.h"

int scale(int x) { return kFactor * x; }

int checked(int x) {
  if (x > 100) throw std::out_of_range("too large");
  return x;
}
