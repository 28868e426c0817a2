// A llama.cpp that gramlet does not know: it has the backend API version VERSION, and little else.
#include <dlfcn.h>

#include <cstdlib>

int version = VERSION;

extern "C" void* ggml_backend_dev_by_type(int) { return &version; }
extern "C" void* ggml_backend_dev_backend_reg(void*) { return &version; }

int main() {
  void* plugin = dlopen(std::getenv("GGML_BACKEND_PATH"), RTLD_NOW);
  reinterpret_cast<void* (*)()>(dlsym(plugin, "ggml_backend_init"))();
}
