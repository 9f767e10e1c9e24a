# torch.fft. Each transform is its n-dimensional form, which calls one of ATen's three kernels.

- helper: shared_encode_fft_norm
  args: (str? norm, bool is_forward)
  output: int(out)
  composite: |
    if norm is not None and norm not in ["forward", "backward", "ortho"]:
        unsupported("pass norm 'forward', 'backward' or 'ortho'")
    out = 1 if norm == "ortho" else 2 if (norm == "forward") == is_forward else 0

- helper: shared_resolve_fft_dims
  args: (Tensor input, int[]? s, int[]? dim)
  output: int[](out)
  composite: out = [axis % input.ndim for axis in dim] if dim is not None else range(input.ndim) if s is None else range(input.ndim - len(s), input.ndim)

# Crops or zero-pads the end of each of `dims` to its length in `s`, where -1 keeps the length.
- helper: shared_resize_signal
  args: (Tensor input, int[]? s, int[] dims)
  composite: |
    signal = input if is_floating_point(input) or is_complex(input) else input * 1.0
    if s is None:
        out = signal
    else:
        lengths = [s[dims.index(axis)] if axis in dims else -1 for axis in range(input.ndim)]
        out = constant_pad_nd(signal, [0 if lengths[axis] == -1 else side * (lengths[axis] - input.shape[axis]) for axis in reversed(range(input.ndim)) for side in range(2)])

- helper: shared_convert_to_complex
  args: (Tensor input)
  composite: out = input if is_complex(input) else complex(input, zeros_like(input))

- helper: shared_transform_complex
  args: (Tensor input, int[]? s, int[]? dim, str? norm, bool is_forward)
  composite: |
    dims = shared.resolve_fft_dims(input, s, dim)
    out = _fft_c2c(shared.convert_to_complex(shared.resize_signal(input, s, dims)), dims, shared.encode_fft_norm(norm, is_forward), is_forward)

- helper: shared_transform_from_real
  args: (Tensor input, int[]? s, int[]? dim, str? norm, bool is_forward)
  composite: |
    dims = shared.resolve_fft_dims(input, s, dim)
    spectrum = _fft_r2c(shared.resize_signal(input, s, dims), dims, shared.encode_fft_norm(norm, is_forward), True)
    out = spectrum if is_forward else _conj_physical(spectrum)

- helper: shared_transform_to_real
  args: (Tensor input, int[]? s, int[]? dim, str? norm, bool is_forward)
  composite: |
    dims = shared.resolve_fft_dims(input, s, dim)
    length = 2 * (input.shape[dims[-1]] - 1) if s is None or s[-1] == -1 else s[-1]
    spectrum = shared.convert_to_complex(shared.resize_signal(input, None if s is None else s[:-1] + [length // 2 + 1], dims))
    out = _fft_c2r(_conj_physical(spectrum) if is_forward else spectrum, dims, shared.encode_fft_norm(norm, is_forward), length)

- helper: fft_fftshift
  args: (Tensor input, int[]? dim = None)
  composite: |
    dims = range(input.ndim) if dim is None else dim
    out = roll(input, [input.shape[axis] // 2 for axis in dims], dims)

- helper: fft_ifftshift
  args: (Tensor input, int[]? dim = None)
  composite: |
    dims = range(input.ndim) if dim is None else dim
    out = roll(input, [(input.shape[axis] + 1) // 2 for axis in dims], dims)

- helper: fft_fftfreq
  args: (int n, float d = 1.0, *, ScalarType? dtype = None, Device? device = None)
  composite: out = cast((arange(n, device=device) + n // 2) % n - n // 2, shared.resolve_dtype(dtype)) * (1 / (n * d))

- helper: fft_rfftfreq
  args: (int n, float d = 1.0, *, ScalarType? dtype = None, Device? device = None)
  composite: out = arange(n // 2 + 1, dtype=shared.resolve_dtype(dtype), device=device) * (1 / (n * d))

# The phases from 0 to 1 of a window. A window of length 1 has only its peak.
- helper: shared_make_window_phases
  args: (int window_length, bool periodic, ScalarType? dtype, Device? device)
  composite: |
    indices = arange(window_length, dtype=shared.resolve_dtype(dtype), device=device)
    out = indices + 0.5 if window_length <= 1 else indices / (window_length if periodic else window_length - 1)

- helper: torch_hamming_window
  args: (int window_length, bool periodic = True, float alpha = 0.54, float beta = 0.46, *, ScalarType? dtype = None, Device? device = None)
  composite: |
    phases = shared.make_window_phases(window_length, periodic, dtype, device)
    out = ones_like(phases) if window_length == 1 else alpha - beta * cos(2 * pi * phases)

- helper: torch_hann_window
  args: (int window_length, bool periodic = True, *, ScalarType? dtype = None, Device? device = None)
  composite: out = torch.hamming_window(window_length, periodic, 0.5, 0.5, dtype=dtype, device=device)

- helper: torch_bartlett_window
  args: (int window_length, bool periodic = True, *, ScalarType? dtype = None, Device? device = None)
  composite: out = 1 - abs(2 * shared.make_window_phases(window_length, periodic, dtype, device) - 1)

- helper: torch_blackman_window
  args: (int window_length, bool periodic = True, *, ScalarType? dtype = None, Device? device = None)
  composite: |
    angles = 2 * pi * shared.make_window_phases(window_length, periodic, dtype, device)
    out = 0.42 - 0.5 * cos(angles) + 0.08 * cos(2 * angles)

- helper: torch_kaiser_window
  args: (int window_length, bool periodic = True, float beta = 12.0, *, ScalarType? dtype = None, Device? device = None)
  composite: |
    phases = shared.make_window_phases(window_length, periodic, dtype, device)
    out = i0(beta * sqrt(4 * phases * (1 - phases))) / i0(new_full(phases, [], beta))

- helper: torch_stft
  args: (Tensor input, int n_fft, int? hop_length = None, int? win_length = None, Tensor? window = None, bool center = True, str pad_mode = "reflect", bool normalized = False, bool? onesided = None, bool? return_complex = None)
  composite: |
    signal = input
    if center:
        padded = F.pad(reshape(input, [1] * (3 - input.ndim) + input.shape), [n_fft // 2] * 2, pad_mode)
        signal = reshape(padded, input.shape[:-1] + padded.shape[-1:])
    frames = unfold(signal, -1, n_fft, n_fft // 4 if hop_length is None else hop_length) * shared.center_window(input, n_fft, win_length, window)
    norm = "ortho" if normalized else "backward"
    spectrum = mT(torch.fft.fft(frames, norm=norm) if is_complex(frames) or onesided == False else torch.fft.rfft(frames, norm=norm))
    out = view_as_real(spectrum) if return_complex == False else spectrum

- helper: fft_fft
  args: (Tensor input, int? n = None, int dim = -1, str? norm = None)
  composite: out = shared.transform_complex(input, None if n is None else [n], [dim], norm, True)

- helper: fft_fft2
  args: (Tensor input, int[]? s = None, int[] dim = [-2, -1], str? norm = None)
  composite: out = shared.transform_complex(input, s, dim, norm, True)

- helper: fft_fftn
  args: (Tensor input, int[]? s = None, int[]? dim = None, str? norm = None)
  composite: out = shared.transform_complex(input, s, dim, norm, True)

- helper: fft_ifft
  args: (Tensor input, int? n = None, int dim = -1, str? norm = None)
  composite: out = shared.transform_complex(input, None if n is None else [n], [dim], norm, False)

- helper: fft_ifft2
  args: (Tensor input, int[]? s = None, int[] dim = [-2, -1], str? norm = None)
  composite: out = shared.transform_complex(input, s, dim, norm, False)

- helper: fft_ifftn
  args: (Tensor input, int[]? s = None, int[]? dim = None, str? norm = None)
  composite: out = shared.transform_complex(input, s, dim, norm, False)

- helper: fft_rfft
  args: (Tensor input, int? n = None, int dim = -1, str? norm = None)
  composite: out = shared.transform_from_real(input, None if n is None else [n], [dim], norm, True)

- helper: fft_rfft2
  args: (Tensor input, int[]? s = None, int[] dim = [-2, -1], str? norm = None)
  composite: out = shared.transform_from_real(input, s, dim, norm, True)

- helper: fft_rfftn
  args: (Tensor input, int[]? s = None, int[]? dim = None, str? norm = None)
  composite: out = shared.transform_from_real(input, s, dim, norm, True)

- helper: fft_irfft
  args: (Tensor input, int? n = None, int dim = -1, str? norm = None)
  composite: out = shared.transform_to_real(input, None if n is None else [n], [dim], norm, False)

- helper: fft_irfft2
  args: (Tensor input, int[]? s = None, int[] dim = [-2, -1], str? norm = None)
  composite: out = shared.transform_to_real(input, s, dim, norm, False)

- helper: fft_irfftn
  args: (Tensor input, int[]? s = None, int[]? dim = None, str? norm = None)
  composite: out = shared.transform_to_real(input, s, dim, norm, False)

- helper: fft_hfft
  args: (Tensor input, int? n = None, int dim = -1, str? norm = None)
  composite: out = shared.transform_to_real(input, None if n is None else [n], [dim], norm, True)

- helper: fft_hfft2
  args: (Tensor input, int[]? s = None, int[] dim = [-2, -1], str? norm = None)
  composite: out = shared.transform_to_real(input, s, dim, norm, True)

- helper: fft_hfftn
  args: (Tensor input, int[]? s = None, int[]? dim = None, str? norm = None)
  composite: out = shared.transform_to_real(input, s, dim, norm, True)

- helper: fft_ihfft
  args: (Tensor input, int? n = None, int dim = -1, str? norm = None)
  composite: out = shared.transform_from_real(input, None if n is None else [n], [dim], norm, False)

- helper: fft_ihfft2
  args: (Tensor input, int[]? s = None, int[] dim = [-2, -1], str? norm = None)
  composite: out = shared.transform_from_real(input, s, dim, norm, False)

- helper: fft_ihfftn
  args: (Tensor input, int[]? s = None, int[]? dim = None, str? norm = None)
  composite: out = shared.transform_from_real(input, s, dim, norm, False)

# Sums frames of shape (batch, n_fft, frame count) that start every `hop_length` samples.
- helper: shared_overlap_add
  args: (Tensor frames, int hop_length)
  composite: |
    length = frames.shape[1] + hop_length * (frames.shape[2] - 1)
    out = col2im(frames, [1, length], [1, frames.shape[1]], [1, 1], [0, 0], [1, hop_length])[:, 0, 0]

- helper: torch_istft
  args: (Tensor input, int n_fft, int? hop_length = None, int? win_length = None, Tensor? window = None, bool center = True, bool normalized = False, bool? onesided = None, int? length = None, bool return_complex = False)
  composite: |
    if return_complex:
        unsupported("remove return_complex=True")
    frames = torch.fft.irfft(input if input.ndim == 3 else input[None], n_fft, 1, "ortho" if normalized else "backward")
    taper = shared.center_window(frames, n_fft, win_length, window)[:, None]
    hop = n_fft // 4 if hop_length is None else hop_length
    start = n_fft // 2 if center else 0
    end = n_fft + hop * (frames.shape[2] - 1) - start if length is None else start + length
    envelope = shared.overlap_add(expand(square(taper), [1] + frames.shape[1:]), hop)
    signal = shared.overlap_add(frames * taper, hop)[:, start:end] / envelope[:, start:end]
    signal = constant_pad_nd(signal, [0, end - start - signal.shape[1]])
    out = signal if input.ndim == 3 else signal[0]

- helper: shared_center_window
  args: (Tensor reference, int n_fft, int? win_length, Tensor? window)
  composite: |
    taper = new_ones(reference, [n_fft if win_length is None else win_length]) if window is None else window
    margin = n_fft - taper.shape[0]
    out = constant_pad_nd(taper, [margin // 2, margin - margin // 2])
