//! The pipeline, without a socket or a framework.
