#include <Python.h>

#include <map>
#include <string>

#include "ops.h"

static auto& registry() {
  static std::map<std::string, int (*)()> ops;
  return ops;
}

Op::Op(const char* name, int (*run)()) {
  if (!registry().emplace(name, run).second) abort();
}

static Op scale_op("scale", [] { return scale(1); });
static Op offset_op("offset", [] { return offset(10); });

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&definition);
  for (auto& [name, run] : registry()) PyModule_AddIntConstant(module, name.c_str(), run());
  return module;
}
