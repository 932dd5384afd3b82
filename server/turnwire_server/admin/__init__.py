"""Work on a whole store or a whole user: backups, copies, exports, erasure and retention."""
