//! Runs the manual's page on loom as tests.
#![doc = include_str!("../../../docs/loom.md")]
