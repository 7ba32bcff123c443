#pragma once
// As torch's stable ABI makes every function that takes a tensor.
#pragma GCC visibility push(hidden)
struct Op {
  Op(const char* name, int (*run)());
};
int scale(int x);
int checked(int x);
int tiny();
extern int hidden_limit;
inline int& calls() {
  static int count;
  return count;
}
#pragma GCC visibility pop

int offset(int x);
extern int (*offset_pointer)(int);
extern int exported_limit;
