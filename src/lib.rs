//! A lock-free parameter store for high-contention trainers.
