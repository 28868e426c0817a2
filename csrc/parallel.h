#pragma once

#include <future>
#include <vector>

namespace gramlet {

// Calls work(0) here and work(1..threads - 1) on new threads. All have ended before an exception leaves.
template <class Work>
void run_in_parallel(int threads, const Work& work) {
  std::vector<std::future<void>> helpers;
  for (int index = 1; index < threads; ++index)
    helpers.push_back(std::async(std::launch::async, work, index));
  work(0);
  for (auto& helper : helpers) helper.get();
}

}  // namespace gramlet
