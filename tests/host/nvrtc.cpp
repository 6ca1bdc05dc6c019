// A test double of NVRTC. Its "cubin" is a length and a shared object, which the host's C++
// compiler makes from the same source with arch/host.cuh.
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <symwin/arch.cuh>

namespace fs = std::filesystem;

struct Unit {
  fs::path folder;
  std::string cubin, log;
};

static std::string slurp(const fs::path& path) {
  return (std::stringstream() << std::ifstream(path).rdbuf()).str();
}

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = *minor = 0; }
const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_COMPILATION"; }

int nvrtcCreateProgram(Unit** unit, const char* source, const char*, int count, char** texts,
                       char** names) {
  std::string folder = fs::temp_directory_path() / "symwin-double-XXXXXX";
  if (!mkdtemp(folder.data())) return 1;
  *unit = new Unit{folder, "", ""};
  std::ofstream((*unit)->folder / "main.cpp") << source;
  for (int i = 0; i < count; ++i) {
    fs::create_directories(((*unit)->folder / names[i]).parent_path());
    std::ofstream((*unit)->folder / names[i]) << texts[i];
  }
  return 0;
}

int nvrtcCompileProgram(Unit* unit, int, char**) {
  std::stringstream command;
  command << "cd " << unit->folder << " && c++ -std=c++17 -O1 -ffp-contract=off "
          << "-fno-strict-aliasing -fno-exceptions -fvisibility-inlines-hidden -fno-tree-pta "
          << "-DSW_HOST_LANES=" << sw::arch::kLanes << " -shared -fPIC -I. main.cpp -o main.so 2>log";
  int status = std::system(command.str().c_str());
  std::string object = slurp(unit->folder / "main.so");
  size_t bytes = object.size();
  unit->cubin = std::string((char*)&bytes, sizeof bytes) + object;
  unit->log = slurp(unit->folder / "log");
  return status ? 6 : 0;
}

int nvrtcDestroyProgram(Unit** unit) { return fs::remove_all((*unit)->folder), delete *unit, 0; }
int nvrtcGetProgramLogSize(Unit* unit, size_t* bytes) { return *bytes = unit->log.size(), 0; }
int nvrtcGetProgramLog(Unit* unit, char* to) { return unit->log.copy(to, unit->log.size()), 0; }
int nvrtcGetCUBINSize(Unit* unit, size_t* bytes) { return *bytes = unit->cubin.size(), 0; }
int nvrtcGetCUBIN(Unit* unit, char* to) { return unit->cubin.copy(to, unit->cubin.size()), 0; }
int nvrtcGetPTXSize(Unit*, size_t* bytes) { return *bytes = 0; }
int nvrtcGetPTX(Unit*, char*) { return 0; }
}
