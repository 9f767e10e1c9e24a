"""Calls for what OpInfo samples omit: defaults, keywords, and functions without samples."""

import torch

#: One call on each line, or several separated by `;`.
CALLS = """
F.cross_entropy(x, label); F.cross_entropy(cube, grid_label); F.cross_entropy(row, label[0])
F.cross_entropy(x, label, row, None, 2, None, "sum", 0.1); F.cross_entropy(x, prob, row)
F.cross_entropy(input=x, target=label, weight=row, ignore_index=0, label_smoothing=0.2)
F.cross_entropy(x, label, label_smoothing=0.2, reduction="none")
F.cross_entropy(x, label, ignore_index=2, label_smoothing=0.3)
F.cross_entropy(x, prob, label_smoothing=0.1); F.nll_loss(x, label, None, False, 2)
F.mse_loss(x, y); F.mse_loss(x, y, False); F.mse_loss(x, y, None, False)
F.mse_loss(x, y, reduction="sum"); F.mse_loss(x, y, weight=prob); F.l1_loss(x, y, weight=prob)
F.huber_loss(x, y, "sum", 0.5); F.huber_loss(x, y, weight=prob); F.smooth_l1_loss(x, y, beta=0.0)
F.binary_cross_entropy_with_logits(x, prob, pos_weight=row); F.binary_cross_entropy(prob, prob * prob)
F.kl_div(x, prob, reduction="batchmean"); F.kl_div(x, y, log_target=True)
F.softplus(x); F.softplus(x, 2, 1); F.softplus(input=x, beta=0.5); torch.nn.functional.silu(x)
F.embedding(label, x); F.embedding(label, x, -1); F.embedding(weight=x, input=label, padding_idx=0)
torch.embedding(x, label); F.one_hot(label, 5); F.linear(x, y); F.linear(x, row); F.linear(x, y, bias=row[:3])
F.layer_norm(x, [4]); F.layer_norm(cube, (4, 2), eps=0.1); F.layer_norm(x, x.shape[-1:], row, row)
F.rms_norm(x * 1e-8, [4]); F.rms_norm(x, (3, 4), y, 0.1); F.rms_norm(x.detach().float() * 1e-4, [4])
F.normalize(x); F.normalize(cube, 1, -1); F.cosine_similarity(x, row); F.cosine_similarity(x, y, eps=5.0)
F.dropout(x); F.dropout(x, 0.3, False); F.dropout(x, p=0.0); torch.dropout(x, 0.3, True)
F.pad(x, (1, 2)); F.pad(x, [1, 0], value=2.0); F.pad(cube, [1, 1], "reflect"); F.elu(x, 2.0, False)
F.softmax(x); F.softmax(cube); F.log_softmax(cube, 1); F.softmax(x.detach().float(), -1, dtype=torch.double)
F.gelu(x, approximate="tanh"); F.adaptive_max_pool2d(cube, 2); F.adaptive_max_pool3d(cube[None], 2)
F.max_pool2d(cube, 2); F.max_pool2d_with_indices(cube, 2); F.max_pool3d_with_indices(cube[None], 2)
torch.max_pool2d(cube, 2); F.unfold(cube[None], 2); F.conv2d(cube, cube[None]); F.conv1d(x, y[None])
F.conv_tbc(cube, cube.mT, row); torch.conv_tbc(cube, cube.mT, row)
torch.max(x); torch.max(x, y); torch.max(x, 1); torch.max(input=x, dim=0, keepdim=True).values
torch.var(x); torch.var(x, False); torch.var(x, 0); torch.var(x, 1, False); x.var(dim=1, correction=0)
torch.round(x * 9); torch.round(x, decimals=1); torch.sum(input=x, dim=0); torch.concat([x, y], 1)
torch.split(x, 2); torch.split(x, [1, 3], 1); x.split(split_size=3, dim=1); x.unfold(1, 2, 1)
torch.where(x > 0, x, y); torch.where(x > 0, input=x, other=0.0); x.where(y > 0, y); x.where(y > 0, 2.0)
torch.norm(x); torch.norm(x, 1); x.norm(dim=1); torch.norm(x, "fro"); torch.norm(x, 2, (0, 1))
torch.linalg.norm(x, 2); torch.linalg.norm(x, 1); torch.linalg.norm(cube, -inf, (2, 0), True)
torch.linalg.norm(row, 1); torch.linalg.norm(x, dim=-1); torch.linalg.diagonal(cube)
torch.diff(x); x.diff(dim=0, prepend=y); torch.movedim(cube, 0, -1); cube.movedim(-1, 0)
torch.nonzero(label); label.nonzero(); torch.detach(x); x.detach(); x.softmax(0); x * x.size(dim=1)
torch.polygamma(1, prob); torch.special.polygamma(1, prob); prob.polygamma(1)
x.to(torch.float32); x.to(label); x.type_as(label); (x * 9).int(); (x * 9).long(); cube.mT; x.T; x.mH
x * x.numel() * x.dim() * x.size()[0] * x.stride(0) + x.storage_offset() + torch.numel(x)
torch.conj(x) * x.conj() * torch.is_floating_point(x) * x.is_floating_point()
x + x.is_complex() + torch.is_complex(x); x.to(torch.promote_types(label.dtype, x.dtype))
row.expand(torch.broadcast_shapes(x.shape, row.shape))
torch.complex(x.detach(), y.detach()); torch.polar(prob.detach(), y.detach()); torch.linalg.eig(x.detach()[:, :3])
torch.view_as_complex(cube.detach()); torch.view_as_complex_copy(cube.detach())
torch.view_as_real_copy(torch.view_as_complex(cube.detach())); torch.detach_copy(x.detach())
torch.as_strided_scatter(x.detach(), row, [4], [2]); x.detach().as_strided_scatter(row, [4], [2])
torch.select_copy(x, 1, 2); torch.slice_copy(x, 1, 1, 3); torch.split_copy(x, 2)
torch.unsafe_split_with_sizes(x, [1, 2]); x.unsafe_split_with_sizes([1, 2])
torch.linalg.polar(x.mT); torch.rand(2, 3); torch.randperm(5); torch.poisson(prob); torch.native_dropout(x, 0.5, True)
torch.convolution(x[None], y[None], None, [1], [0], [1], False, [0], 1)
torch.affine_grid_generator(x[None, :2, :3], [1, 1, 2, 2], True)
torch.segment_reduce(x, "sum", lengths=label); torch.native_group_norm(cube, row, row, 3, 4, 2, 2, 0.1)
torch._softmax(x, 1, False); torch._log_softmax(x, 1, False); torch._safe_softmax(x, 1)
torch._adaptive_avg_pool2d(cube, [2, 2]); torch._adaptive_avg_pool3d(cube[None], [2, 2, 1])
torch._conj(spectrum); spectrum._conj(); torch._conj_copy(spectrum); torch._conj_physical(x); x._conj_physical()
torch._neg_view(x); x._neg_view(); torch._neg_view_copy(x); torch._lazy_clone(x); x._lazy_clone()
torch._is_all_true(x > 0); (x > 0)._is_all_true(); torch._is_any_true(x > 0); (x > 0)._is_any_true()
torch._euclidean_dist(x, y); torch._prelu_kernel(x, row); torch._reshape_alias_copy(x, [12], [1])
torch._linalg_det(x[:, :3])[0]; torch._linalg_slogdet(x[:, :3])[1]; torch._linalg_svd(x)[1]
torch._linalg_eigh(x @ x.T)[0]; torch._linalg_solve_ex(x[:, :3], y)[0]; torch._standard_gamma(prob)
torch._unsafe_index(x, [label]); torch._unsafe_index_put(x, [label], y); torch._fft_r2c(x.detach(), [1], 0, True)
torch._weight_norm_interface(x, y[:, :1].contiguous())[0]; torch._masked_softmax(x, y > 1, 1, 2)
torch._embedding_bag(x, label, label[1:])[0]; torch._trilinear(x, y, prob, [], [], [], [1])
torch.zeros_like(torch.empty_like(x)); torch.zeros_like(torch.empty(2, 3)); torch.zeros_like(x.new_empty(2))
F.pad(cube, [1, 2], "circular"); F.pad(cube[None], [-1, 1, 2, 1], "circular"); F.pad(cube, (1, 1), mode="replicate")
F.binary_cross_entropy(prob, prob * prob, row); F.multi_margin_loss(x, label, weight=row); x - x.long(); x * x.to(torch.int32) * x.bool()
torch.adaptive_max_pool1d(cube, 2); torch.max_pool1d(x, 2); torch.max_pool1d_with_indices(x, 2); torch.max_pool3d(cube[None], 2)
F.adaptive_max_pool1d_with_indices(x, 2); F.adaptive_max_pool2d_with_indices(cube, 2); F.max_pool1d_with_indices(x, 2)
F.adaptive_max_pool3d_with_indices(cube[None], 2); F.max_pool2d(cube, 2, return_indices=True)
F.lp_pool1d(cube, 2, 2); F.lp_pool2d(cube, 2, 2, 1); F.lp_pool3d(cube[None], 2, (1, 2, 2)); F.lp_pool2d(cube, inf, 2)
F.interpolate(cube[None], scale_factor=2); F.interpolate(cube[None], scale_factor=(2, 3), mode="bilinear")
F.interpolate(cube, size=5, mode="linear", align_corners=True); F.interpolate(cube[None], cube.shape[:2], mode="area")
F.conv2d(cube, cube[None], padding="same"); F.fold(x.T[None], (2, 4), 2); F.affine_grid(x[None, :2, :3], [1, 1, 2, 2], True)
torch.grid_sampler(cube[None], cube[None], 0, 1, True); F.embedding_bag(label[None], x); F.embedding_bag(label, x, label[1:], mode="max")
torch.alpha_dropout(x, 0.3, True); torch.feature_alpha_dropout(cube, 0.3, True); torch.feature_dropout(cube, 0.3, True)
F.dropout1d(cube); F.dropout1d(x); F.gumbel_softmax(x); F.gumbel_softmax(x, 0.5, True); F.rrelu(x, training=True)
F.scaled_dot_product_attention(cube, cube, cube, dropout_p=0.5)
torch.batch_norm(x, row, row, None, None, True, 0.1, 0.1, False); F.batch_norm(x, row, row * row); F.instance_norm(cube, weight=row)
torch.instance_norm(cube, None, None, row, row * row, False, 0.1, 0.1, False); torch.norm_except_dim(cube, 2, 1)
torch.fake_quantize_per_tensor_affine(x.float(), 0.1, 0, -8, 7); torch.fake_quantize_per_channel_affine(x.float(), (row * row).float(), (row * 0).int(), 1, -8, 7)
torch.hann_window(5); torch.hann_window(1); torch.hamming_window(5, False); torch.blackman_window(4); torch.bartlett_window(4); torch.kaiser_window(5)
torch.fft.fftfreq(5, 0.5); torch.fft.rfftfreq(6); torch.fft.rfft(x).abs(); torch.fft.irfft(torch.fft.rfft(x, n=8) * torch.fft.rfft(y, n=8))
torch.where(x > 0); torch.nonzero(x > 0, as_tuple=True); (x > 0).nonzero(as_tuple=True); torch.unique(label, return_counts=True)
torch.meshgrid(row, x[0], indexing="xy"); torch.broadcast_tensors(x, row); torch.triu_indices(3, 4, 1); x.repeat_interleave(label, 0)
torch.cov(x); x.cov(fweights=label[[0, 0, 2, 2]], aweights=prob[0]); torch.vander(row); torch.linalg.vander(x[0])
torch.svd(x); x.svd(); torch.linalg.svd(x, full_matrices=False); torch.norm(x, "nuc"); torch.quantile(x, prob[0], 1)
torch.rnn_tanh_cell(x, y, x.T @ y, y.T @ x); torch.rnn_relu_cell(x, y, x.T @ y, y.T @ x, row, row)
torch.gru_cell(x, y[:, :1], prob, prob[:, :1]); torch.lstm_cell(x, (y[:, :1], y[:, 1:2]), x.T @ y, row[:, None], row)
F.grouped_mm(x.float()[None], (x.T @ y).float()[None]); torch.native_channel_shuffle(cube.detach(), 2); F.native_channel_shuffle(cube.detach(), 2)
torch.tensordot(cube, x, dims=([1, 0], [1, 0])); torch.tensordot(x, y, ([0], [0])); torch.gradient(x, spacing=2.0)
F.upsample(cube, scale_factor=2); F.upsample_nearest(cube, 3); F.upsample_bilinear(cube[None], 3); F.linear_cross_entropy(x, y, label)
torch.istft(torch.stft(x.flatten(), 4, 2, window=prob[0], return_complex=True), 4, 2, window=prob[1], length=13)
torch.fake_quantize_per_channel_affine(x.float(), row.exp().float(), (row * 0).int(), axis=1, quant_min=-8, quant_max=7)
F.fractional_max_pool2d_with_indices(cube, 2, (2, 1)); F.fractional_max_pool3d_with_indices(torch.stack([cube, -cube, cube * 2])[None], 1, 1)
F.fractional_max_pool2d(cube, 1, output_ratio=(0.5, 0.5)); F.fractional_max_pool3d(torch.stack([cube, -cube, cube * 2])[None], 1, (2, 2, 1), return_indices=True)
F.triplet_margin_with_distance_loss(x, y, prob, swap=True); x * x.ndimension() * x.nelement()
"""


def list_calls():
    lines = CALLS.strip().splitlines()
    return [call.strip() for line in lines for call in line.split(";")]


def make_tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {"x": (3, 4), "y": (3, 4), "row": (4,), "prob": (3, 4), "cube": (3, 4, 2)}
    tensors = {
        name: torch.randn(shape, dtype=torch.float64, generator=generator)
        for name, shape in shapes.items()
    }
    tensors["prob"] = tensors["prob"].softmax(-1)
    for name in ("x", "y", "prob", "cube"):
        tensors[name].requires_grad_()
    return tensors | {
        "spectrum": torch.tensor([1 + 2j, 3 - 1j]),
        "label": torch.tensor([2, 0, 1]),
        "grid_label": torch.tensor([[3, 0], [-100, 1], [2, 2]]),
    }
