//! The trie against an ordered map, and the root protocol step by step.
