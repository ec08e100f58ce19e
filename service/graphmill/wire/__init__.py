"""What travels in requests and replies: JSON, .npy and .npz, and the Open Inference Protocol."""
