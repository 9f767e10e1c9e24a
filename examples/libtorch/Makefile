# make TORCH=/path/to/libtorch   (a pip installation's `torch` directory also works)
ROOT := ../..
OUT ?= $(ROOT)/build/libtorch_example

run: $(OUT)
	$(OUT)

$(OUT): main.cpp
	mkdir -p $(dir $@)
	$(CXX) -std=c++20 -DAT_PER_OPERATOR_HEADERS -I$(ROOT) -I$(ROOT)/gradsmith/include \
	  -isystem $(TORCH)/include $< -o $@ \
	  -L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -Wl,--no-as-needed -ltorch_cpu -lc10
