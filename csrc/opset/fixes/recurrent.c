/* The recurrent layers that stock cannot lower at a dynamic length. */
#include "opset/fixes/notation.h"

NAME(op);
NAME(input);
NAME(hx);
NAME(params);
NAME(has_biases);
NAME(num_layers);
NAME(dropout);
NAME(train);
NAME(bidirectional);
NAME(batch_first);
NAME(x);
NAME(at);
NAME(layer);
NAME(side);
NAME(sides);
NAME(each);
NAME(own);
NAME(step);
NAME(gates);
NAME(cell);
NAME(hidden);
NAME(passes);
NAME(lasts);
NAME(is_backward);

#define OWN(position) ITEM(own, N(position))
#define TIMES_WEIGHT(value, weight) MatMul(value, Transpose(weight, LIST(N(1), N(0))))
#define GATE(position, function) EMIT(function, ITEM(gates, N(position)))

/* One direction of one layer. Each gives its outputs, and then its last states. */
static const lk_procedure one_pass = PROCEDURE(
    "one_pass", TAKES(op, x, hx, at, own, has_biases, is_backward),
    RULE("an LSTM with a projection, which ONNX's has not", IS_OP("lstm.input"),
         LET(x, TIMES_WEIGHT(x, OWN(0))), LET(x, IF(has_biases, Add(x, Add(OWN(2), OWN(3))), x)),
         LET(step, CALL("begin_scan", EACH(each, hx, PICK(each, at)), x)),
         LET(gates, EMIT("Split", Add(ITEM(step, N(2)), TIMES_WEIGHT(ITEM(step, N(0)), OWN(1))),
                         AXIS(N(-1)), WITH("num_outputs_i", N(4)), OUTPUTS(N(4)))),
         LET(cell, Add(Mul(GATE(1, "Sigmoid"), ITEM(step, N(1))),
                       Mul(GATE(0, "Sigmoid"), GATE(2, "Tanh")))),
         LET(hidden, TIMES_WEIGHT(Mul(GATE(3, "Sigmoid"), EMIT("Tanh", cell)), OWN(-1))),
         LET(step, CALL("end_scan", LIST(hidden, cell), hidden, is_backward)),
         LIST(ITEM(step, N(2)), UNSQUEEZE(ITEM(step, N(0)), N(0)),
              UNSQUEEZE(ITEM(step, N(1)), N(0)))),
    RULE("a plain RNN", OTHERWISE,
         LET(step,
             EMIT("RNN", x, UNSQUEEZE(OWN(0), N(0)), UNSQUEEZE(OWN(1), N(0)),
                  IF(has_biases, UNSQUEEZE(Concat(N(0), OWN(2), OWN(3)), N(0)), NOTHING), NOTHING,
                  Slice(hx, at, ADD(at, N(1)), N(0)), WITH("hidden_size_i", SIZE(hx, N(2))),
                  WITH("activations_s",
                       LIST(IF(IS_OP("rnn_relu.input"), TEXT("Relu"), TEXT("Tanh")))),
                  WITH("direction_s", IF(is_backward, TEXT("reverse"), TEXT("forward"))),
                  OUTPUTS(N(2)))),
         LIST(SQUEEZE(ITEM(step, N(0)), N(1)), ITEM(step, N(1)))));

#define TIME_FIRST(value) IF(batch_first, Transpose(value, LIST(N(1), N(0), N(2))), value)
#define PASS_COUNT MULTIPLY(num_layers, sides)
#define PARAMETERS_FROM(position) MULTIPLY(position, DIVIDE(LENGTH(params), PASS_COUNT))

#define ALL_LAYERS                                                                                 \
    LET(x, TIME_FIRST(input)), LET(sides, ADD(bidirectional, N(1))), LET(lasts, EMPTY_LIST),       \
        EACH(layer, RANGE(N(0), num_layers),                                                       \
             LET(x, IF(ALL(layer, train, dropout),                                                 \
                       ITEM(EMIT("Dropout", x, AS(dropout, T(FLOAT)), N(1), OUTPUTS(N(2))), N(0)), \
                       x)),                                                                        \
             LET(passes,                                                                           \
                 EACH(side, RANGE(N(0), sides), LET(at, ADD(MULTIPLY(layer, sides), side)),        \
                      USE(one_pass, op, x, hx, at,                                                 \
                          SLICE(params, PARAMETERS_FROM(at), PARAMETERS_FROM(ADD(at, N(1)))),      \
                          has_biases, side))),                                                     \
             LET(x, Concat(N(2), EACH(each, passes, ITEM(each, N(0))))),                           \
             LET(lasts, ADD(lasts, passes))),                                                      \
        ADD(LIST(TIME_FIRST(x)), EACH(at, RANGE(N(1), LENGTH(ITEM(lasts, N(0)))),                  \
                                      Concat(N(0), EACH(each, lasts, ITEM(each, at)))))

const lk_fix lk_recurrent_fixes[] = {
    FIX("recurrent_layer", "lstm.input", "ignores `proj_size`, so the model is invalid",
        DIFFERENT(SIZE(ITEM(hx, N(0)), N(2)), SIZE(ITEM(hx, N(1)), N(2))), ALL_LAYERS),
    FIX("recurrent_layer", "rnn_tanh.input rnn_relu.input",
        "unrolls the traced length of a dynamic axis", ALWAYS, ALL_LAYERS),
    {0},
};
