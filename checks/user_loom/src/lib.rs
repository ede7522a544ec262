//! Runs the manual's page on loom as tests.
#![doc = include_str!("../../../docs/concurrent-types/loom.md")]
