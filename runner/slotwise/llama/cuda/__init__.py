"""The backend for a model that slotwise's GPU kernels run: its plan, its check and its steps."""
