# make TORCH=/path/to/libtorch STEP=step.pt2   (a pip installation's `torch` directory also works)
OUT ?= ../../build/train_example

run: $(OUT)
	$(OUT) $(STEP)

$(OUT): train.cpp
	mkdir -p $(dir $@)
	$(CXX) -std=c++20 -DAT_PER_OPERATOR_HEADERS -isystem $(TORCH)/include $< -o $@ \
	  -L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -Wl,--no-as-needed -ltorch -ltorch_cpu -lc10
