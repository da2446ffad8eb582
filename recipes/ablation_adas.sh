#!/usr/bin/env bash
# ADAS's Tables 4 and 5 on real frames and two CPU cores: CamVid day → dusk and KITTI.
#   for seed in 0 1 2; do SEED=$seed bash recipes/ablation_adas.sh DATA OUT; done
# Seed 0 comes first: it makes the translations that all seeds share, and the rows that have one seed.
source "$(dirname "$0")/setup.sh"
S=$(dataset camvid:day) T=$(dataset camvid:dusk) K=$(dataset kitti) RESNET=timm/resnet18.a1_in1k HERE=$OUT/seed_$SEED

if [ "$SEED" = 0 ]; then
    run adas_mtdt.py --source "$S" --target "$T" "$K" --perceptual "$RESNET" --crop 128 --steps 2400 --decay 0.5 \
        --gan hinge --betas 0.5 0.999 --rec-weight 10 --per-weight 3 --out "$OUT/mtdt"
fi

# Every row trains for 600 steps on the source, as in ablation_controluda.sh, and then for 300 and 150 on its own images.
run 05_refine_mic.py --source "$S" --batch 2 --lr 3e-4 --alpha 0.99 --backbone "$RESNET" --freeze-bn --head-width 32 \
    --class-bias --crop 160 --head-lr-factor 50 --steps 600 --seed "$SEED" --out "$HERE/start"
shared=(--target "$T" "$K" --optimiser adamw --head-lr-factor 10 --weight-decay 0.01)
off=(--no-bars-source --no-bars-target) second=("${shared[@]}" --lr 1e-4 --steps 150 --m 100 --seed "$((SEED + 200))")
without_bars() {
    local row=$1
    shift
    run adas_bars.py "$@" "${shared[@]}" "${off[@]}" --init "$HERE/start" --lr 3e-4 --steps 300 --seed "$((SEED + 100))" \
        --out "$HERE/${row}_warmup"
    run adas_bars.py "$@" "${second[@]}" "${off[@]}" --init "$HERE/${row}_warmup" --out "$HERE/$row"
}
without_bars source_only --source "$S"
without_bars translations --translated "$OUT/mtdt"
bars=(--translated "$OUT/mtdt" "${second[@]}" --init "$HERE/translations_warmup")
run adas_bars.py "${bars[@]}" --out "$HERE/adas"
if [ "$SEED" = 0 ]; then
    run adas_bars.py "${bars[@]}" --no-bars-source --out "$HERE/bars_target"
    run adas_bars.py "${bars[@]}" --no-bars-target --out "$HERE/bars_source"
    tool colour_transfer --source "$S" --target "$T" --out "$OUT/colour/camvid"
    tool colour_transfer --source "$S" --target "$K" --out "$OUT/colour/kitti"
    without_bars colour --translated "$OUT/colour/camvid" "$OUT/colour/kitti"
    without_bars upper_bound --translated "$T" "$K"  # the targets' true labels
    tool filters bars --model "$HERE/adas" --generated "$OUT/mtdt/camvid" --target "$T"
fi

tool table "$OUT"/seed_* --data "$(dataset camvid:dusk-test)" "$(dataset kitti:test)" "$(dataset camvid:day-test)" \
    --mean-of 2 --per-class --rows start source_only colour translations bars_source bars_target adas upper_bound \
    --margins adas translations --margins adas source_only --margins translations source_only \
    --margins upper_bound translations --margins upper_bound source_only
