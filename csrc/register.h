#pragma once

namespace naiad {

// Registers every operator, unless this copy of the library or another has. Runs on loading too.
void register_operators();

}  // namespace naiad
