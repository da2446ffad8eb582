#!/usr/bin/env bash
# ADAS on real frames and two CPU cores: CamVid day → CamVid dusk and KITTI at once, with DeepLabv2 on a ResNet-18.
#   bash recipes/multi_target.sh DATA OUT    DATA holds camvid/ and kitti/ (plain folders train/ and test/)
# Settings were chosen on the targets' training splits. The scores in OUT/scores/ are on their test splits.
source "$(dirname "$0")/setup.sh"
S=camvid:day=$DATA/camvid RESNET=timm/resnet18.a1_in1k
targets=(--target "camvid:dusk=$DATA/camvid" "kitti=$DATA/kitti")
tests=("camvid:dusk-test=$DATA/camvid" "kitti:test=$DATA/kitti")

# The GAN settings are the official code's. The ResNet stands in for VGG19.
run adas_mtdt.py --source "$S" "${targets[@]}" --perceptual "$RESNET" --crop 128 --steps 2400 --decay 0.5 \
    --gan hinge --betas 0.5 0.999 --rec-weight 10 --per-weight 3 --seed "$SEED" --out "$OUT/mtdt"

# Both rows train for 1,800 steps with AdamW, as SGD falls far short in so few, and then for 100 with the paper's SGD.
shared=("${targets[@]}" --batch 2) off=(--no-bars-source --no-bars-target)
first=("${shared[@]}" "${off[@]}" --backbone "$RESNET" --freeze-bn --stride 16 --head-width 32 --crop 224
    --optimiser adamw --lr 3e-4 --head-lr-factor 10 --weight-decay 0.01 --steps 1800 --seed "$SEED")
again=("${shared[@]}" --steps 100 --seed "$((SEED + 1))")
run adas_bars.py --translated "$OUT/mtdt" "${first[@]}" --out "$OUT/warmup"
run adas_bars.py --translated "$OUT/mtdt" "${again[@]}" --init "$OUT/warmup" --m 50 --out "$OUT/adas"
run adas_bars.py --source "$S" "${first[@]}" --out "$OUT/source_first"
run adas_bars.py --source "$S" "${again[@]}" "${off[@]}" --init "$OUT/source_first" --out "$OUT/source_only"

for data in "${tests[@]}"; do
    for row in source_only adas; do
        run 01_prior.py --model "$OUT/$row" --data "$data" --out "$OUT/scores/${row}_${data%%:*}"
    done
done
for data in "${tests[@]}"; do
    name=${data%%:*}
    tool report "$OUT" --data "$data" --rows "source_only_$name" "adas_$name" --picture "results_$name.png"
done
echo "translations: $OUT/mtdt/preview.png"
