#pragma once

#include <string>
#include <vector>

namespace attnscope::cli {

// Parses the arguments and runs the command. Returns the exit status, or throws.
int run(const std::vector<std::string>& arguments);

}  // namespace attnscope::cli
