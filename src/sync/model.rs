//! The primitives of a loom build.
