//! The file formats: their headers, and how to tell them apart.

pub(super) mod checksums;
mod deferred_errors;
pub(super) mod index;
mod json;
pub(crate) mod listed;
pub(super) mod npy;
pub(super) mod npz;
pub(super) mod safetensors;
pub(super) mod sniff;
pub(crate) mod streamed;
