// Hands a call on to dispatch.py, in the Python process that loaded this library.
#pragma once

#include <cstdint>

int forward_words(const char* name, const uint64_t* words, int count);

// It converts to the status of any of the libraries.
struct Status {
  int code;
  template <class Code>
  operator Code() const {
    return Code(code);
  }
};

template <class... Arguments>
Status forward(const char* name, Arguments... arguments) {
  const uint64_t words[] = {uint64_t(arguments)..., 0};
  return {forward_words(name, words, sizeof...(arguments))};
}

#define FORWARD(...)                       \
  {                                        \
    return forward(__func__, __VA_ARGS__); \
  }

// Fails. It is weak, so that a definition in another file takes its place.
#define UNSUPPORTED(name) \
  extern "C" __attribute__((weak)) int name() { return forward("unsupported", #name); }
