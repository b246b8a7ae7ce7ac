//! Tests of the cache folder.
