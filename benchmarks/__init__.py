"""Speed and accuracy beside the peers. See docs/performance.md."""
