// The headers of PyTorch that every generated source parses. The build precompiles this file.
//
// It includes no header of gradsmith, so one precompiled copy serves every version of the runtime.
#include <ATen/TensorOperators.h>
#include <ATen/core/IListRef.h>
#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
