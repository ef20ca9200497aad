#pragma once

// Spares our headers the generated one, which is slow to compile.
namespace tensorferry::wire::v1 {
class Ask;
class Bye;
class Entry;
class Failure;
class Frame;
class Handoff;
class Hello;
class Post;
class Status;
}  // namespace tensorferry::wire::v1

namespace tensorferry {
namespace pb = wire::v1;
}  // namespace tensorferry
