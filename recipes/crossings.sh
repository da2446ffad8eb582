#!/usr/bin/env bash
# DINOv2 in both trainers, and the two methods crossed, on real frames and two CPU cores.
#   bash recipes/crossings.sh DATA OUT CAMVID MULTI     the last two are the OUTs of camvid.sh and multi_target.sh
# No setting here was tuned. The scores in OUT/scores/ are on camvid:dusk-test.
source "$(dirname "$0")/setup.sh"
CAMVID=${3:?give the OUT of camvid.sh} MULTI=${4:?give the OUT of multi_target.sh}
S=$(dataset camvid:day) T=$(dataset camvid:dusk) K=$(dataset kitti) TEST=$(dataset camvid:dusk-test)

# DINOv2-small, each trainer against its own source-only row. A new head needs a high rate in so few steps.
dinov2=(--backbone facebook/dinov2-small --head-width 32 --crop 224 --head-lr-factor 200 --steps 300 --seed "$SEED")
run 05_refine_mic.py --source "$S" "${dinov2[@]}" --batch 4 --out "$OUT/dinov2_source_05"
run 05_refine_mic.py --source "$S" --target "$T" "${dinov2[@]}" --batch 4 --alpha 0.99 --out "$OUT/dinov2_mic"
dinov2+=(--target "$T" "$K" --batch 2)
run adas_bars.py --source "$S" "${dinov2[@]}" --no-bars-source --no-bars-target --out "$OUT/dinov2_source_bars"
run adas_bars.py --translated "$MULTI/mtdt" "${dinov2[@]}" --warmup 200 --m 50 --out "$OUT/dinov2_adas"

# MTDT-Net's images into Eq. 5, with the settings of camvid.sh's second stage.
again=(--init "$CAMVID/baseline" --source "$S" --batch 4 --lr 3e-4 --head-lr-factor 50 --alpha 0.99 --seed "$((SEED + 1))")
run 05_refine_mic.py "${again[@]}" --target "$T" --pseudo-source "$MULTI/mtdt/camvid" --steps 400 --out "$OUT/eq5_on_translations"

# ControlUDA's images into BARS, from the source-only model of multi_target.sh.
run adas_bars.py --init "$MULTI/source_first" --translated "camvid=$CAMVID/s2t" --target "$T" --batch 4 --optimiser adamw \
    --lr 1e-4 --head-lr-factor 10 --steps 300 --warmup 200 --m 50 --seed "$SEED" --out "$OUT/bars_on_drawings"

# Two targets in 03 and 05, briefly.
run 01_prior.py --model "$CAMVID/baseline" --data "$K" --out "$OUT/prior_k"
run 02_hed.py --hed "$CAMVID/small/hed" --data "$K" --out "$OUT/edges_k"
run 03_train_controlnet.py --target "$T" "$K" --prior "$CAMVID/prior_t" "$OUT/prior_k" --edges "$CAMVID/edges_t" "$OUT/edges_k" \
    --sd "$CAMVID/small/sd" --captioner "$CAMVID/small/captioner" --size 128x96 --steps 600 --batch 8 --accumulate 1 \
    --lr 2e-3 --decoder-lr 1e-3 --decay 0.5 --no-checkpointing --preview-steps 4 --preview-guidance 1 --seed "$SEED" \
    --out "$OUT/controlnet"
run 04_sample.py --controlnet "$OUT/controlnet" --source "$S" --prior "$CAMVID/prior_s" --edges "$CAMVID/edges_s" \
    --frames 60 --size 480x368 --ddim-steps 4 --guidance 1 --seed "$SEED" --out "$OUT/s2t"
run 05_refine_mic.py "${again[@]}" --target "$T" "$K" --pseudo-source "$OUT/s2t" --steps 100 --out "$OUT/two_targets"

rows=(dinov2_source_05 dinov2_mic dinov2_source_bars dinov2_adas eq5_on_translations bars_on_drawings two_targets)
for row in "${rows[@]}"; do
    run 01_prior.py --model "$OUT/$row" --data "$TEST" --out "$OUT/scores/$row"
done
tool report "$OUT" --data "$TEST" --rows "${rows[@]}"
